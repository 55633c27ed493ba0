"""TensorFlow 1, knowing nothing of gingham."""

import tempfile

import numpy as np
import tensorflow.compat.v1 as tf
from scenario import case, main, normal, raised

tf.disable_v2_behavior()
X = normal(8, 6)


def in_session(function):
    def run():
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            return function()

    run.__name__ = function.__name__
    return case(run)


def started():
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return session


@in_session
def conditionals():
    x, training = tf.placeholder(tf.float32, [None, 6]), tf.placeholder_with_default(False, [])
    w, mean, count = tf.Variable(normal(6, 6)), tf.Variable(tf.zeros(6)), tf.Variable(0)

    def learning(h):
        with tf.control_dependencies([tf.assign(mean, 0.9 * mean + 0.1 * tf.reduce_mean(h, 0))]):
            return tf.nn.dropout(h, rate=0.3)

    h = x @ w
    h = tf.cond(training, lambda: learning(h), lambda: h - mean)
    h = tf.cond(
        h[0, 0] > 0,
        lambda: h * tf.cast(tf.assign_add(count, 1), tf.float32) / 9 + tf.random_uniform([]),
        lambda: tf.cond(h[0, 1] > 0, lambda: tf.tanh(h), lambda: -h / 2),
    )
    loss = tf.reduce_mean(h**2)
    step = tf.train.GradientDescentOptimizer(0.01).minimize(loss, var_list=[w])
    with started() as session:
        losses = [
            session.run([loss, step], {x: X[n:] * (-1) ** (n % 3), training: True})[0]
            for n in (0, 0, 0, 4, 4)
        ]
        return losses, session.run(loss, {x: X}), session.run([mean, count, w])


@in_session
def sparse_updates():
    rows, train = tf.placeholder(tf.int32, [None]), tf.train
    optimizers = [
        train.AdamOptimizer(0.1),
        train.MomentumOptimizer(0.1, 0.9),
        train.AdagradOptimizer(0.1),
        train.GradientDescentOptimizer(0.1),
        train.RMSPropOptimizer(0.1),
    ]
    tables = [tf.Variable(normal(9, 3), use_resource=n == 2) for n in range(len(optimizers))]
    losses = [tf.reduce_sum(tf.sin(tf.nn.embedding_lookup(x, rows))) for x in tables]
    steps = [x.minimize(loss) for x, loss in zip(optimizers, losses, strict=True)]
    with started() as session:
        for chosen in ([1, 4, 1, 1, 8], [0, 4, 4, 2, 3], [7] * 5):
            session.run(steps, {rows: chosen})
        return session.run(tables), raised(session.run, steps, {rows: [1, 2, 3, 4, 9]})


@in_session
def pipelines_summaries_and_checkpoints():
    x = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(X).repeat(5)).get_next()
    with tf.device("/cpu:0"):
        w = tf.Variable(tf.truncated_normal([6, 2]))
    loss = tf.reduce_mean(tf.nn.softplus(x @ w))
    step = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_or_create_global_step())
    summary, numbers = tf.summary.merge([tf.summary.scalar("loss", loss)]), []
    tf.summary.histogram("w", w)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with tf.train.MonitoredTrainingSession(checkpoint_dir=folder) as session:
                while not session.should_stop():
                    text = session.run([summary, step])[0]
                    numbers.append(tf.Summary.FromString(text).value[0].simple_value)
        return numbers, tf.train.load_variable(folder, w.op.name)


@in_session
def errors_assignments_and_callables():
    x, w = tf.placeholder(tf.float32, []), tf.Variable(1.0)
    with tf.control_dependencies([tf.assert_less(x, 5.0)]):
        step = tf.assign_add(w, tf.check_numerics(1 / x, "inverse"))
    halve = tf.assign_sub(w, w / 2)
    with started() as session:
        errors = [raised(session.run, step, {x: value}) for value in (1, 9, 0, 2)]
        first = session.make_callable(halve)()
        w.load(8, session)
        return errors, first, session.run(step, {x: 4}), w.eval(session)


@in_session
def a_loop_that_stays_on_the_cpu():
    w = tf.Variable(normal(6))
    update = tf.assign_add(w, tf.cos(w))
    loop = tf.while_loop(lambda n, _: n < 3, lambda n, x: (n + 1, x * w), [0, np.ones(6, "f4")])
    with started() as session:
        return [session.run(x) for x in (update, loop, update, loop)]


if __name__ == "__main__":
    main()
