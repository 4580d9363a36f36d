from pathlib import Path

from gpuemu import Case
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.explaining import inquire
from gpuemu_core.fuzz.worker import ACTIONS
from gpuemu_core.model.options import Options


def failure(kernel, op, grad=False, engine="ttir", **recipe):
    """The campaign, and the case's stored failure."""
    options = Options(device="emulated", framework="torch", grad=grad, engine=engine)
    campaign = Campaign(kernel, op, options, call_first=False)
    result = campaign.attempt(Case(campaign.subject.op, **{"dtype": "float32", **recipe}), keep=True)
    assert result.status == "fail", result
    return campaign, result


def explained(kernel, op, **recipe):
    """What `gpuemu explain` finds, in this process."""
    campaign, result = failure(kernel, op, **recipe)
    return inquire(
        lambda action, argument: ACTIONS[action](campaign, argument, None),
        campaign.header,
        Path(result.stored),
    )


def line_with(file, comment):
    (number,) = [
        number
        for number, text in enumerate(Path(file).read_text().split("\n"), 1)
        if text.endswith((f"# {comment}", f"// {comment}"))
    ]
    return number


def suspects(found):
    """The first three, as their reasons by line."""
    return {each.line.line: "; ".join(each.reasons) for each in found.traced.causes.suspects[:3]}
