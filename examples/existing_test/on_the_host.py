import numpy as np
from ipuverify_save import save
from projection import project

random = np.random.RandomState(0)
x, weight = random.randn(16, 64).astype("f"), random.randn(32, 64).astype("f")
y = project(x, weight, shards=4)
save("projection", y, x, weights={"weight": weight}, replica_axis=0, dtype="float16", shards=4)
