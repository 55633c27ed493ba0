"""Image operations as TensorFlow's CPU computes them, in terms that XLA has."""

from collections.abc import Callable

from gingham.frontends.tensorflow.private import Operation, Tensor, tf


def _adjust_hue(_: Operation, images: Tensor, delta: Tensor) -> Tensor:
    """Turns each colour between its least and greatest channel. XLA goes by way of the saturation,
    which loses a pixel whose channels are all negative."""
    pixels = tf.cast(images, tf.float32)
    red, green, blue = tf.split(pixels, 3, -1)
    high = tf.maximum(tf.maximum(red, green), blue)
    chroma = high - tf.minimum(tf.minimum(red, green), blue)
    hue = tf.where(
        tf.equal(high, red),
        green - blue,
        tf.where(tf.equal(high, green), blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    sixths = tf.math.floormod(tf.math.divide_no_nan(hue, chroma) + 6 * delta + [5.0, 3, 1], 6)
    depth = tf.clip_by_value(tf.minimum(sixths, 4 - sixths), 0, 1)
    return tf.cast(high - chroma * depth, images.dtype)


def _whole(x: Tensor) -> Tensor:
    return tf.where(x < 0, tf.math.ceil(x), tf.floor(x))


def _rounded(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    return _whole(x) + _whole(2 * (x - _whole(x)))


def _reflected(x: Tensor, length: Tensor) -> Tensor:
    x -= 2 * length * _whole(x / (2 * length))
    below = tf.where(x < -length, x + 2 * length, -x - 1)
    return tf.where(x < 0, below, tf.where(x >= length, 2 * length - x - 1, x))


def _wrapped(x: Tensor, length: Tensor) -> Tensor:
    turns = _whole(x / tf.maximum(length - 1, 1))
    return x - length * tf.where(x < 0, turns - 1, tf.where(x > length - 1, turns, 0.0))


FILL_MODES: dict[bytes, Callable[[Tensor, Tensor], Tensor]] = {
    b"REFLECT": _reflected,
    b"WRAP": _wrapped,
    b"NEAREST": lambda x, _: x,
}
"""Where a coordinate outside the image leads, before it is clipped. CONSTANT leaves it outside."""


def _projective_transform(
    op: Operation, images: Tensor, transforms: Tensor, size: Tensor, fill: Tensor = 0.0
) -> Tensor:
    """Each pixel of the result is read from where its image's transform sends it."""
    batch, height, width, channels = tf.unstack(tf.shape(images), 4)
    t = tf.unstack(transforms[:, None, None, :], 8, -1)
    row = tf.cast(tf.range(size[0]), tf.float32)[:, None]
    column = tf.cast(tf.range(size[1]), tf.float32)
    scale = t[6] * column + t[7] * row + 1
    x, y = ((t[n] * column + t[n + 1] * row + t[n + 2]) / scale for n in (0, 3))
    lengths = [tf.cast(n, tf.float32) for n in (height, width)]
    if fold := FILL_MODES.get(op.get_attr("fill_mode")):
        y, x = (
            tf.clip_by_value(fold(z, length), 0, length - 1)
            for z, length in zip((y, x), lengths, strict=True)
        )
    fill, pixels = (
        tf.cast(fill, images.dtype),
        tf.reshape(images, [batch * height * width, channels]),
    )

    def read(y: Tensor, x: Tensor) -> Tensor:
        inside = (y >= 0) & (y < lengths[0]) & (x >= 0) & (x < lengths[1])
        row, column = (tf.cast(tf.where(inside, z, 0.0), tf.int32) for z in (y, x))
        place = (tf.range(batch)[:, None, None] * height + row) * width + column
        return tf.where(inside[..., None], tf.gather(pixels, place), fill)

    def between(z: Tensor, value: Callable[[Tensor], Tensor]) -> Tensor:
        low = tf.floor(z)
        first, second = (tf.cast(value(end), tf.float32) for end in (low, low + 1))
        return (low + 1 - z)[..., None] * first + (z - low)[..., None] * second

    if op.get_attr("interpolation") == b"NEAREST":
        result = read(_rounded(y), _rounded(x))
    else:
        result = between(y, lambda row: between(x, lambda column: read(row, column)))
    return tf.where(tf.equal(scale, 0)[..., None], fill, tf.cast(result, images.dtype))


RULES: dict[str, Callable[..., Tensor]] = {
    "AdjustHue": _adjust_hue,
    "ImageProjectiveTransformV2": _projective_transform,
    "ImageProjectiveTransformV3": _projective_transform,
}
