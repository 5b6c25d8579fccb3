"""The tolerances that PyTorch's databases declare, for the tests of its own that ours resemble."""

from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride

# Each compares an op's results on ordinary samples with another implementation's.
VALUES = (
    "TestCommon.test_compare_cpu",
    "TestCommon.test_numpy_ref",
    "TestUnaryUfuncs.test_reference_numerics_normal",
    "TestBinaryUfuncsDevice.test_reference_numerics",
    "TestReductions.test_ref_small_input",
    "TestFFT.test_reference_1d",
    "TestFFT.test_reference_nd",
    "TestMasked.test_reference_masked",
    "TestForeach.test_parity",
)
NONCONTIGUOUS = (*VALUES, "TestCommon.test_noncontiguous_samples")
INPLACE = (*VALUES, "TestCommon.test_variant_consistency_eager")
OUT = (*VALUES, "TestCommon.test_out")
GRADIENT = ("TestBwdGradients.test_fn_grad", "TestCompositeCompliance.test_backward")
MODULE = ("TestModule.test_forward", "TestModule.test_cpu_gpu_parity")
CHANNELS_LAST = (*MODULE, "TestModule.test_memory_format")
# By the optimizer's implementation.
OPTIMIZER = {
    "foreach": ("TestOptimRenewed.test_foreach_matches_forloop",),
    "fused": ("TestOptimRenewed.test_fused_matches_forloop",),
}
PLAIN_OPTIMIZER = ("TestOptimRenewed.test_forloop_goes_right_direction",)


def declared(info, tests, dtype, **parameters):
    """The (rtol, atol) that `info` gives those tests on the CPU, or on every device."""
    rtol = atol = 0.0
    for test in tests:
        for decorator in info.get_decorators(*test.split("."), "cpu", dtype, parameters):
            if isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol = max(rtol, decorator.d[dtype].rtol)
                atol = max(atol, decorator.d[dtype].atol)
    return rtol, atol
