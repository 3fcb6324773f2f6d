"""The operators that TorchNeuron runs on the CPU.

From AWS's `torch_api_compatibility.md` in aws-neuron/torch-neuronx, for the public beta (Neuron SDK 2.33). That
table is by Python function, so an operator that only a backward pass uses may be missing here.
"""

from collections.abc import Sequence
from typing import Any

BY_KIND = {
    "sorting and counting": "sort kthvalue median nanmedian mode _unique2 unique_consecutive bincount bucketize "
    "count_nonzero histogram",
    "reductions": "var var_mean aminmax nansum norm renorm cumprod _logcumsumexp trace vdot addbmm",
    "indexing": "scatter_reduce index_reduce take put unfold_backward _embedding_bag _embedding_bag_forward_only",
    "elementwise": "nan_to_num logaddexp xlogy fmod fmax fmin atan2 hypot copysign heaviside nextafter frexp erfc sinc "
    "lgamma digamma polygamma igamma igammac i0 gcd lcm complex polar _efficientzerotensor",
    "random numbers": "multinomial bernoulli exponential poisson randperm cauchy geometric log_normal",
    "layers and losses": "leaky_relu_backward _prelu_kernel softshrink rrelu_with_noise replication_pad1d_backward "
    "max_pool2d_with_indices binary_cross_entropy huber_loss smooth_l1_loss nll_loss2d_forward",
    "linear algebra": "_linalg_svd linalg_qr linalg_inv_ex _linalg_eigh _linalg_det _linalg_slogdet linalg_cholesky_ex "
    "linalg_lu_factor_ex linalg_lu_solve triangular_solve linalg_matrix_exp linalg_cross _fft_r2c _fft_c2r",
}
ALWAYS = {name for names in BY_KIND.values() for name in names.split()}
FOR_INTEGERS = ("mm", "bmm", "addmm")
# By how many of their first arguments must be contiguous
FOR_STRIDED = {"scaled_dot_product_attention": 3, "lerp": 2}


def falls_back(operator: str, args: Sequence[Any]) -> bool:
    """`operator` is a name such as `aten::sort`."""
    name = operator.removeprefix("aten::").removesuffix("_")
    if name in FOR_INTEGERS:
        return not args[0].is_floating_point()
    return name in ALWAYS or not all(each.is_contiguous() for each in args[: FOR_STRIDED.get(name, 0)])
