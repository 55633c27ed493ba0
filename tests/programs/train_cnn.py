"""Keras's data parallelism over every device, knowing nothing of gingham. Prints losses as JSON.

    python train_cnn.py [COORDINATOR [kill|leave]]

It resumes from the checkpoint in the working folder. The last argument is how process 1 then ends.
"""

import json
import os
import signal
import sys

import jax
import numpy as np

coordinator, ending, *_ = *sys.argv[1:], "", ""
if coordinator:
    jax.distributed.initialize(coordinator, cluster_detection_method="mpi4py")

sys.modules["tensorflow"] = None  # Keras would spend seconds loading it, only to seed it.
import keras  # noqa: E402

EPOCHS, BATCH = 4, 16
if jax.device_count() > 1:
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
keras.utils.set_random_seed(0)
model = keras.Sequential([
    keras.Input((8, 8, 1)),
    keras.layers.Conv2D(4, 3, activation="relu"),
    keras.layers.Flatten(),
    keras.layers.Dense(3),
])  # fmt: skip
model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
random = np.random.default_rng(0)
x, y = random.standard_normal((3, BATCH, 8, 8, 1), np.float32), random.integers(0, 3, (3, BATCH))
process, processes = jax.process_index(), jax.process_count()
x, y = (np.concatenate(np.split(a, processes, axis=1)[process]) for a in (x, y))


def end(epoch, logs):
    if ending and process == 1 and epoch == 2:
        if ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit()


callbacks = [
    keras.callbacks.BackupAndRestore(f"backup{process}"),
    keras.callbacks.LambdaCallback(on_epoch_begin=end),
]
history = model.fit(x, y, BATCH // processes, EPOCHS, 0, callbacks, shuffle=False)
if process == 0:
    print(json.dumps(history.history["loss"]))
