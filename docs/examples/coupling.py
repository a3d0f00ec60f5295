import normkit as nk

example = [1, 2, 6]
for others in ([[0, 0, 0], [2, 1, 3]], [[9, 9, 9], [5, 3, 7]]):
    batch = [example, *others]
    print("batch:", nk.batch_norm(batch)[0].round(2), "layer:", nk.layer_norm(batch)[0].round(2))
