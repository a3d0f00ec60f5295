"""Chooses a problem's kernel and cuts up its work. Nothing here touches an array's data."""
