from tests.campaigns.mutation import campaign
from tests.helpers.cases import CASES


def test_the_audit_catches_damaged_kernels():
    counts = campaign("cpu", [CASES["optimizer"], CASES["views"]], per_kernel=4)
    outcomes = [outcome for _, outcome in counts.elements()]
    assert outcomes.count("caught") >= 5 and "missed" not in outcomes
