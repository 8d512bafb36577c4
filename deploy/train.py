"""The job that the deploy files run: trains a small classifier on Ray, records it, and checks the run.

python deploy/train.py runs/first --workers 2
"""

import argparse
import sys

import numpy as np

import capture

EXAMPLES, FEATURES, CLASSES, REPLICA_BATCH = 2048, 32, 4, 32


def train(strategy, epochs):
    """Runs on every worker. Put your own model and data here."""
    import keras
    import tensorflow as tf

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden = keras.layers.Dense(64, activation="relu")
            self.logits = keras.layers.Dense(CLASSES)

        def call(self, batch):
            capture.tap("example", batch["id"], dims=["example"])
            hidden = capture.tap("hidden", self.hidden(batch["x"]), dims=["example", "unit"])
            return self.logits(hidden)

    x = np.random.default_rng(0).normal(size=(EXAMPLES, FEATURES)).astype("float32")
    inputs = {"id": np.arange(EXAMPLES, dtype="int32"), "x": x}
    data = tf.data.Dataset.from_tensor_slices((inputs, x[:, :CLASSES].argmax(axis=1).astype("int32")))
    data = data.batch(REPLICA_BATCH * strategy.num_replicas_in_sync)

    with strategy.scope():
        model = Classifier()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model.fit(data, epochs=epochs, shuffle=False, verbose=0).history["loss"]


def train_on_tpu(path, epochs, if_exists):
    """One process drives all the chips of a TPU VM, so this is a plain Ray task with a session of its own."""
    import tensorflow as tf

    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    with capture.session(path, if_exists=if_exists):
        return train(tf.distribute.TPUStrategy(resolver), epochs)


def parser():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("path", help="where the run goes: a folder, s3://... or gs://...")
    flags.add_argument("--workers", type=int, default=1)
    flags.add_argument("--gpus-per-worker", type=int, default=0)
    flags.add_argument("--tpu-chips", type=int, default=0, help="train on one TPU VM with this many chips")
    flags.add_argument("--epochs", type=int, default=3)
    flags.add_argument("--retries", type=int, default=0)
    flags.add_argument("--if-exists", choices=["error", "resume", "overwrite"], default="error")
    return flags


def main():
    flags = parser().parse_args()
    if flags.tpu_chips:
        import ray

        ray.init(address="auto")
        task = ray.remote(resources={"TPU": flags.tpu_chips}, max_retries=0)(train_on_tpu)
        losses = ray.get(task.remote(flags.path, flags.epochs, flags.if_exists))
    else:
        losses, *_ = capture.launch(
            train,
            flags.path,
            args=(flags.epochs,),
            workers=flags.workers,
            gpus_per_worker=flags.gpus_per_worker,
            retries=flags.retries,
            if_exists=flags.if_exists,
        )

    run = capture.open(flags.path)
    last_epoch = list(run.records("example", epoch=flags.epochs - 1, attempt=run.attempts - 1))
    replicas = {record.replica for record in last_epoch}
    seen = np.sort(np.concatenate([record.value for record in last_epoch]))
    print(
        f"loss {losses[0]:.3f} -> {losses[-1]:.3f} on {len(replicas)} replica(s); the run is in {flags.path}"
    )
    if run.dropped or not np.array_equal(seen, np.arange(EXAMPLES)):
        sys.exit(f"The last epoch does not hold every example once. Dropped records: {run.dropped}")
    print("The last epoch holds every example exactly once.")


if __name__ == "__main__":
    main()
