import dask.array as da
import numpy as np
import xarray as xr

import normkit as nk

np.save("table.npy", np.random.default_rng(0).normal(1000, 3, (6000, 41)).astype(np.float32))

# --8<-- [start:mapped]
features = np.load("table.npy", mmap_mode="r")[:, :-1]  # the last column is the label
train, test = features[:5000], features[5000:]

m = nk.moments(train, axis=0)
out = np.lib.format.open_memmap("test.npy", "w+", test.dtype, test.shape)
nk.batch_norm(test, mean=m.mean, var=m.var, eps=0, out=out)
# --8<-- [end:mapped]
print(f"mapped: mean {out.mean():.2f}, standard deviation {out.std():.2f}")

# --8<-- [start:spread]
lengths = np.array([[1e-4], [2e-4], [3e-4]])
print(nk.batch_norm(lengths).ravel().round(2))
print(nk.batch_norm(lengths, eps=0).ravel().round(2))
# --8<-- [end:spread]

# --8<-- [start:missing]
x = np.array([[1.0, 10.0], [np.nan, 20.0], [3.0, np.nan]])
valid = ~np.isnan(x)
y = np.where(valid, nk.batch_norm(x, mask=valid, eps=0), np.nan)
print(y)
# --8<-- [end:missing]


# --8<-- [start:dask]
def read(_, block_info):
    rows = slice(*block_info[0]["array-location"][0])
    return np.load("table.npy", mmap_mode="r")[rows, :-1]


x = da.empty(features.shape, chunks=(1000, -1)).map_blocks(read, dtype=features.dtype)
y = nk.batch_norm(x, eps=0)  # nothing is read yet
y.store(np.lib.format.open_memmap("scaled.npy", "w+", y.dtype, y.shape))
# --8<-- [end:dask]
print(f"Dask: standard deviation {np.load('scaled.npy').std():.6f}")

temperature = xr.DataArray(x, dims=("time", "site"))
temperature = temperature.where(temperature < 1006)


# --8<-- [start:xarray]
def standardize(x):
    valid = ~np.isnan(x)
    return np.where(valid, nk.layer_norm(x, mask=valid, eps=0), np.nan)


core = [["time"]]
anomaly = xr.apply_ufunc(
    standardize, temperature, input_core_dims=core, output_core_dims=core, dask="allowed"
)
# --8<-- [end:xarray]
gaps_stay = bool((anomaly.isnull() == temperature.isnull()).all())
print(f"xarray: standard deviation {float(anomaly.std()):.6f}, gaps stay: {gaps_stay}")
