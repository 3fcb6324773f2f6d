"""Each rule has a program that trips it and a near miss that does not, all lowered by torch-xla itself."""

import re

import pytest
import torch
from torch_xla import _XLAC
from torch_xla.core import xla_builder, xla_model

from conformance.trainium import violations
from conformance.trainium.rules import RULES

F32, I32, I64 = torch.float32, torch.int32, torch.int64


def on_xla(*shape, dtype=F32):
    return xla_builder.create_placeholder_tensor(shape or (4, 4), dtype)


def hlo(tensor):
    _XLAC._set_all_reduce_token(_XLAC._xla_get_default_device(), None)  # Or the next collective would follow this.
    return _XLAC._get_xla_tensors_hlo([tensor])


def edited(tensor, old, new):
    """For what PyTorch has no operator for: the HLO of the nearest program, with one attribute changed."""
    text = hlo(tensor)
    assert old in text
    return text.replace(old, new)


def window(wrong, dilation):
    return edited(on_xla(8).cumsum(0), "window={size=8", f"window={{size=8 {dilation}={2 if wrong else 1}")


def scatter(dtype, reduce):
    return hlo(on_xla(4, dtype=dtype).scatter_reduce(0, on_xla(4, dtype=I64), on_xla(4, dtype=dtype), reduce))


def counted(text, length):
    """The indices become a count, which torch-xla itself would upload as a constant."""
    return re.sub(rf"(= s64\[{length}\]\S*) parameter\(\d+\)", r"\1 iota(), iota_dimension=0", text)


def custom_call(target):
    return hlo(_XLAC._xla_custom_call([on_xla()], target, [[4, 4]], [F32], False, "", 0, {})[0])


def transposed_convolution(stride):
    return hlo(torch.nn.functional.conv_transpose2d(on_xla(1, 1, 6, 6), on_xla(1, 1, 2, 2), stride=stride, dilation=2))


PROGRAMS = {
    "EMOD025": lambda wrong: edited(on_xla(7).exp(), "f32[7]", "f32[<=7]" if wrong else "f32[7]"),
    "EVRF004": lambda wrong: hlo(on_xla(dtype=torch.complex64 if wrong else F32).exp()),
    "EVRF005": lambda wrong: edited(on_xla().to(torch.float8_e4m3fn), "e4m3fn[", "e4m3fnuz[" if wrong else "e5m2["),
    "EVRF051": lambda wrong: hlo(on_xla().to(torch.float8_e4m3fn if wrong else torch.float8_e5m2)),
    "EVRF011": lambda wrong: transposed_convolution(2).replace(" pad=", " stride=2x2 pad=" if wrong else " pad="),
    "ESPP004": lambda wrong: edited(on_xla().bfloat16(), "bf16[", "f4e2m1fn[" if wrong else "f16["),
    "EVRF006": lambda wrong: edited(
        torch.rand(4, device="xla"), "rng_default", "rng_philox" if wrong else "rng_default"
    ),
    "EVRF010": lambda wrong: transposed_convolution(2 if wrong else 1),
    "EVRF013": lambda wrong: hlo(on_xla(dtype=I32 if wrong else F32).topk(2).values),
    "EVRF015": lambda wrong: custom_call("AwsNeuronSiluForward" if wrong else "AwsNeuronSilu"),
    "EVRF016": lambda wrong: scatter(torch.int8 if wrong else F32, "sum"),
    "EVRF017": lambda wrong: window(wrong, "lhs_dilate"),
    "EVRF018": lambda wrong: window(wrong, "rhs_dilate"),
    "EVRF019": lambda wrong: hlo(on_xla().cummax(0).indices if wrong else on_xla().cumsum(0)),
    "EVRF022": lambda wrong: hlo(torch.bitwise_right_shift(*(on_xla(dtype=I64 if wrong else I32) for _ in range(2)))),
    "EVRF029": lambda wrong: hlo(on_xla().sort().values if wrong else on_xla().amax(0)),
    "EVRF031": lambda wrong: counted(hlo(on_xla(4 if wrong else 5).index_copy(0, on_xla(5, dtype=I64), on_xla(5))), 5),
    "EVRF056": lambda wrong: counted(hlo(on_xla(4 if wrong else 5, 3).index_select(0, on_xla(5, dtype=I64))), 5),
    "EVRF035": lambda wrong: hlo(on_xla(dtype=I32 if wrong else F32) @ on_xla(dtype=I32 if wrong else F32)),
    "EVRF060": lambda wrong: (
        scatter(I32, "amax")
        if wrong
        else hlo(on_xla(4, dtype=I32).index_copy(0, on_xla(2, dtype=I64), on_xla(2, dtype=I32)))
    ),
    "EVRF061": lambda wrong: hlo(_XLAC._xla_all_reduce("sum", on_xla(dtype=I32 if wrong else F32), 1.0, [[0]], False)),
    "EVRF062": lambda wrong: hlo(on_xla(dtype=I64 if wrong else I32) ** on_xla(dtype=I64 if wrong else I32)),
    "EVRF063": lambda wrong: hlo(
        xla_model.reduce_scatter("sum", on_xla(dtype=I32 if wrong else F32), 1.0, 0, 1, [[0]])
    ),
    "ESFH002": lambda wrong: edited(on_xla(dtype=I64) * 0, "s64[] constant(0)", f"u64[] constant({2**32 - 1 + wrong})"),
    "EVRF001": lambda wrong: hlo(
        torch.triangular_solve(on_xla(), on_xla())[0] if wrong else on_xla().tril() @ on_xla()
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", [rule.code for rule in RULES])
def test_a_rule_trips_on_its_program_and_not_on_a_near_miss(code):
    before = _XLAC._get_ir_debug()
    _XLAC._set_ir_debug(True)
    try:
        found = [code in {each.code for each in violations(PROGRAMS[code](wrong))} for wrong in (True, False)]
    finally:
        _XLAC._set_ir_debug(before)
    assert found == [True, False]


def test_text_that_is_not_hlo_is_not_called_clean():
    with pytest.raises(ValueError, match="no ENTRY"):
        violations("module @jit { }")
