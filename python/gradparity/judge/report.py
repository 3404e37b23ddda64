"""The judge's report as typed objects. Fields that a later version adds are in `Report.json`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

Verdict = Literal["pass", "fail", "inconclusive"]
_T = TypeVar("_T", "Finding", "TensorResult", "Power", "Run")


@dataclass(frozen=True)
class Finding:
    """One fault. `cause` is a name that `gradparity explain` knows."""

    cause: str
    message: str
    step: int = 0
    stage: str = ""
    tensors: list[str] = field(default_factory=list)
    axis: str | None = None
    factor: float | None = None
    rank: int | None = None
    module: str | None = None
    notes: list[str] = field(default_factory=list)
    help: str = ""
    evidence: dict[str, float] = field(default_factory=dict)
    consequences: int = 0
    ranks: list[int] = field(default_factory=list)
    pipeline_stage: int | None = None
    experts: list[int] = field(default_factory=list)
    module_class: str | None = None
    source: str | None = None  # the user's file and line, as "train.py:88"


@dataclass(frozen=True)
class TensorResult:
    """One key in one step. `error` is the relative L2 distance from the reference."""

    step: int
    key: str
    error: float
    bound: float
    ok: bool


@dataclass(frozen=True)
class Power:
    """The smallest relative errors that would have been caught.

    `rank` is for one rank's part of the gradients, `balance` for the distance of any one gradient from the sum of its
    contributions, and `forward` for a module's output. All but the first three figures are None where the report has
    none.
    """

    overall: float
    scale: float
    weakest: float
    weakest_tensor: str = ""
    rank: float | None = None
    clip_norm: float | None = None
    update: float | None = None
    balance: float | None = None
    forward: float | None = None


@dataclass(frozen=True)
class Run:
    """The judgement of one candidate. The first finding is the root cause."""

    verdict: Verdict
    layout: str = ""
    precision: str = ""
    reason: str = ""
    bounds: str = ""
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)  # the reason, by stage
    power: Power | None = None
    tensors: list[TensorResult] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list)
    reason_code: str = ""  # why there is no verdict, for programs
    protection: str = ""  # of the user's files, after `check`: "private_view" or "diverted"
    warnings: list[str] = field(default_factory=list)  # what may be wrong, though the verdict does not rest on it
    differences: list[str] = field(default_factory=list)  # between two commands, before any pin


@dataclass(frozen=True)
class Report:
    """What the judge concluded. `str` gives the terminal report, and only a pass is true."""

    verdict: Verdict
    runs: list[Run]
    text: str = field(repr=False)
    json: dict[str, Any] = field(repr=False)

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def findings(self) -> list[Finding]:
        return [finding for run in self.runs for finding in run.findings]

    @property
    def cause(self) -> str | None:
        """The root cause, if there is a finding."""
        return self.findings[0].cause if self.findings else None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text


def parse_report(data: dict[str, Any], text: str) -> Report:
    return Report(data["verdict"], [_parse_run(run) for run in data["runs"]], text, data)


def _parse_run(data: dict[str, Any]) -> Run:
    unchecked: dict[str, str] = {}
    for item in data.get("unchecked", []):
        unchecked[item["stage"]] = "; ".join(filter(None, [unchecked.get(item["stage"]), item["reason"]]))
    findings = [
        _build(Finding, item, evidence={name: _number(value) for name, value in item.get("evidence", {}).items()})
        for item in data.get("findings", [])
    ]
    return _build(
        Run,
        data,
        findings=findings,
        tensors=[_build(TensorResult, item) for item in data.get("tensors", [])],
        power=_build(Power, data["power"]) if data.get("power") else None,
        unchecked=unchecked,
    )


def _number(value: float | str | None) -> float:
    """JSON has no NaN or infinity, so the report spells them out."""
    return float("nan" if value is None else value)


def _build(kind: type[_T], data: dict[str, Any], **parsed: Any) -> _T:
    values = {}
    for item in fields(kind):
        value = data.get(item.name)
        if item.type is float or (item.type == float | None and value is not None):
            value = _number(value)
        if value is not None:
            values[item.name] = value
    return kind(**{**values, **parsed})
