"""Get the value where `print` gives only a name such as "Add:0"."""

import tensorflow as tf

import capture


def main(path=None):
    tf.compat.v1.disable_eager_execution()
    with capture.session(path) as session, tf.compat.v1.Session() as v1_session:
        total = tf.add(2.0, 3.0)
        print(total)
        result = capture.tap("total", total) ** 2

        print(capture.tensors(v1_session.graph, result))
        capture.watch_ops(v1_session.graph, "pow:0")  # by name, with no edit to the graph's code
        v1_session.run(result)

    run = capture.open(session.path)
    for name in run.taps:
        print(name, "=", next(run.records(name)).value)


if __name__ == "__main__":
    main()
