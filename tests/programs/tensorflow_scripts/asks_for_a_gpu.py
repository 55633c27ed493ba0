import jax
import tensorflow as tf

(gpu,) = tf.config.list_physical_devices("GPU")
tf.config.experimental.set_memory_growth(gpu, True)
tf.config.set_visible_devices(gpu, "GPU")
assert tf.config.experimental.get_memory_growth(gpu) and tf.test.is_gpu_available()
with tf.device(tf.config.list_logical_devices("GPU")[0].name):
    assert tf.function(tf.square)(tf.constant(3.0)) == 9
assert jax.devices("gpu") == jax.devices("gingham") and jax.default_backend() == "gingham"

asking = "tf.config.list_physical_devices('GPU') or tf.config.list_logical_devices('GPU')"
assert not eval(compile(asking, "/lib/site-packages/any/library.py", "eval"))

tf.config.set_visible_devices([], "GPU")
assert not tf.config.get_visible_devices("GPU") and not tf.test.gpu_device_name()
