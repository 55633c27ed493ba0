"""Mixed precision, with the lists of operators that torch documents for CUDA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.cuda.aliases import kind_of
from gingham.frontends.pytorch.private import replace
from gingham.frontends.pytorch.recording.recorder import recorder

NARROWED = """_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d prelu addmm addmv addr addbmm baddbmm bmm mm mv matmul einsum linear linalg_vecdot
    linalg_multi_dot chain_matmul lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention"""
IN_FLOAT32 = """acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow softplus
    layer_norm native_layer_norm rms_norm group_norm norm frobenius_norm nuclear_norm linalg_vector_norm
    linalg_matrix_norm cosine_similarity dist pdist cdist renorm logsumexp softmax log_softmax sum prod
    cumsum cumprod cross_entropy_loss nll_loss nll_loss2d poisson_nll_loss cosine_embedding_loss
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss multi_margin_loss soft_margin_loss triplet_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa"""
PROMOTED = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put scatter_add tensordot"
)
CASTABLE = torch.float32, torch.float16, torch.bfloat16


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, torch.Tensor):
        is_due = x.dtype != dtype and x.dtype in CASTABLE and not x.is_cpu
        return private.TensorBase.to(x, dtype=dtype) if is_due else x
    return [_cast(y, dtype) for y in x] if type(x) is list else x


def _narrow(_: Sequence[Any]) -> torch.dtype:
    return private.autocast_dtype(private.NAME)


def _widest(arguments: Sequence[Any]) -> torch.dtype:
    dtypes = {x.dtype for x in arguments if isinstance(x, torch.Tensor) and x.dtype in CASTABLE}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _kernel(
    call: Callable[..., Any], choose: Callable[..., torch.dtype], *arguments: Any, **options: Any
) -> Any:
    dtype = choose(arguments)
    with private.without_autocast():
        return call(*[_cast(x, dtype) for x in arguments], **options)


def register(aten: torch.library.Library, everything: torch.library.Library) -> None:
    everything.fallback(torch.library.fallthrough_kernel, private.AUTOCAST_KEY)
    for names, choose in (
        (NARROWED, _narrow),
        (IN_FLOAT32, lambda _: torch.float32),
        (PROMOTED, _widest),
    ):
        for name in names.split():
            for overload in private.functional_overloads(name):
                kernel = functools.partial(_kernel, private.caller_of(overload), choose)
                aten.impl(overload, kernel, private.AUTOCAST_KEY)
    _rename_devices()
    _watch_scalers()


def _rename_devices() -> None:
    def renamed(original: Any, *arguments: Any, **options: Any) -> Any:
        named = {
            key: kind_of(x) if key in ("device", "device_type") else x for key, x in options.items()
        }
        return original(*map(kind_of, arguments), **named)

    replace(torch.amp.autocast, "__init__", renamed)
    replace(torch.amp, "custom_fwd", renamed)
    replace(torch.amp, "custom_bwd", renamed)
    for name in ("get_autocast_dtype", "set_autocast_dtype", "set_autocast_enabled"):
        replace(torch, name, renamed)
    replace(
        torch,
        "is_autocast_enabled",
        lambda original, device_type="cuda": original(kind_of(device_type)),
    )
    replace(torch, "get_autocast_gpu_dtype", lambda _: _narrow(()))

    def new_scaler(
        original: Any, scaler: Any, device: Any = "cuda", *arguments: Any, **options: Any
    ) -> None:
        original(scaler, kind_of(getattr(device, "type", device)), *arguments, **options)

    replace(torch.amp.GradScaler, "__init__", new_scaler)


def _watch_scalers() -> None:
    """Between scaling a loss and updating the scale, an overflow is the scaler's to find."""

    def scale(original: Any, scaler: Any, *arguments: Any, **options: Any) -> Any:
        if scaler.is_enabled():
            recorder.note_scaling(True)
        return original(scaler, *arguments, **options)

    def start(original: Any, scaler: Any, device: Any) -> None:
        """From the host, so that the first step is the same program as the next."""
        original(scaler, torch.device("cpu"))
        private.move_scale(scaler, device)

    def update(original: Any, *arguments: Any, **options: Any) -> Any:
        recorder.note_scaling(False)
        return original(*arguments, **options)

    replace(torch.amp.GradScaler, private.SCALER_START, start)
    replace(torch.amp.GradScaler, "scale", scale)
    replace(torch.amp.GradScaler, "update", update)
