"""What a call is: its operands, options, checks and plan. Nothing here touches an array's data."""
