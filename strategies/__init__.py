"""Where each `tf.distribute` strategy keeps its replicas. Users reach all of it through `capture`."""
