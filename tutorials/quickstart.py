"""Learn the height of the land from airports, with a Matern prior on the globe.

Prints the error and the interval coverage with each airport left out, and saves quickstart.png.
The data are from the airportsdata package, by Mike Borsetti (MIT licence).
"""

import time

import airportsdata
import matplotlib.pyplot as plt
import numpy as np

from mfgp import GPRegressor, Matern, plot
from mfgp.spaces import Sphere

METRES_PER_FOOT = 0.3048

rows = np.array([(a["lat"], a["lon"], a["elevation"]) for a in airportsdata.load().values()])
lat, lon, feet = rows.T
earth = Sphere(2, radius=6371)  # so length scales are in kilometres
X, y = earth.from_latlon(lat=lat, lon=lon), feet * METRES_PER_FOOT

start = time.perf_counter()
model = GPRegressor(Matern(earth)).fit(X, y)
print(f"Fitted {len(X):,} airports in {time.perf_counter() - start:.1f} s")
print(
    f"  smoothness {model.kernel_.nu:.2f}, length scale {model.kernel_.lengthscale:.0f} km, "
    f"noise {model.noise_:.0f} m"
)

mean, sd = model.loo()
errors = mean - y
print(f"Their elevations have sd {y.std():.0f} m. Predicting each one from all the others:")
print(f"  root mean squared error {np.sqrt(np.mean(errors**2)):.0f} m")
print(f"  95% intervals cover {np.mean(np.abs(errors) < 1.96 * sd):.1%}")

figure, (top, bottom) = plt.subplots(
    2, figsize=(10, 9.5), subplot_kw={"projection": "mollweide"}, layout="constrained"
)
plot.world_map(model, ax=top, vmin=0, vmax=2500, label="metres")
plot.world_map(model, ax=bottom, quantity="sd", label="metres")
top.set_title("Airport elevation: posterior mean")
bottom.set_title("Uncertainty: posterior standard deviation")
figure.savefig("quickstart.png", dpi=130)
print("Saved quickstart.png")
