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
    fill = tf.cast(fill, images.dtype)
    pixels = tf.reshape(images, [batch * height * width, channels])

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


def _patches(op: Operation, images: Tensor) -> Tensor:
    """XLA convolves with zeros and ones, which is slow and turns an infinity into NaNs."""
    channels = tf.shape(images)[3]
    counts: list[Tensor] = []
    for axis in (2, 1):
        size, stride, rate = (op.get_attr(x)[axis] for x in ("ksizes", "strides", "rates"))
        length, span = tf.shape(images)[axis], (size - 1) * rate + 1
        is_same = op.get_attr("padding") == b"SAME"
        count = (length - (1 if is_same else span)) // stride + 1
        missing = tf.maximum((count - 1) * stride + span - length, 0)
        padding = [[0, 0]] * (6 - axis)
        padding[axis] = [missing // 2, missing - missing // 2]
        places = tf.range(count)[:, None] * stride + tf.range(size) * rate
        images = tf.gather(tf.pad(images, padding), places, axis=axis)
        counts.insert(0, count)
        channels *= size
    shape = [tf.shape(images)[0], *counts, channels]
    return tf.reshape(tf.transpose(images, [0, 1, 3, 2, 4, 5]), shape)


def _nearest_gradient(op: Operation, gradient: Tensor, size: Tensor) -> Tensor:
    """Each pixel gets the sum over its copies. After `UpSampling2D`, they lie in equal blocks."""
    known, shape = tf.get_static_value(size), gradient.shape.with_rank(4).as_list()[1:]
    if known is not None and None not in shape and not op.get_attr("align_corners"):
        height, width, channels = shape
        (down, rest), (across, more) = divmod(height, known[0]), divmod(width, known[1])
        if not rest and not more:
            blocks = tf.reshape(gradient, [-1, known[0], down, known[1], across, channels])
            return tf.reduce_sum(blocks, [2, 4])
    for axis in (1, 2):
        order = [axis, *(n for n in range(4) if n != axis)]
        before, after = size[axis - 1], tf.shape(gradient)[axis]
        aligned = tf.cast((after > 1) & op.get_attr("align_corners"), tf.int32)
        scale = tf.cast(before - aligned, tf.float32) / tf.cast(after - aligned, tf.float32)
        centres = tf.cast(tf.range(after), tf.float32) + 0.5 * op.get_attr("half_pixel_centers")
        sources = (_rounded if op.get_attr("align_corners") else tf.floor)(centres * scale)
        sources = tf.minimum(tf.cast(sources, tf.int32), before - 1)
        sums = tf.math.unsorted_segment_sum(tf.transpose(gradient, order), sources, before)
        gradient = tf.transpose(sums, [order.index(n) for n in range(4)])
    return gradient


RULES: dict[str, Callable[..., Tensor]] = {
    "AdjustHue": _adjust_hue,
    "ExtractImagePatches": _patches,
    "ResizeNearestNeighborGrad": _nearest_gradient,
    "ImageProjectiveTransformV2": _projective_transform,
    "ImageProjectiveTransformV3": _projective_transform,
}
