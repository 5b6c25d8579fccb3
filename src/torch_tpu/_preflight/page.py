"""The report as one HTML page, with no script and nothing to fetch."""

from html import escape

from . import wording
from .report import Report, size

_STYLE = """
:root { color-scheme: light dark; --hbm: #3b7dd8; --live: #d9822b; --bad: #d33f3f; --good: #1e8e4e;
  --rule: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin: 0; } h2 { font-size: 1.1rem; margin: 2rem 0 .4rem; }
.passed { color: var(--good); } .failed { color: var(--bad); } .quiet { opacity: .7; }
.problem { border-left: 4px solid var(--bad); padding: .3rem .8rem; background: #d33f3f18; }
.problem, dd, td:last-child { overflow-wrap: anywhere; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.5rem; }
dt { opacity: .7; } dd { margin: 0; }
.table { overflow-x: auto; } table { border-collapse: collapse; width: 100%; font-size: 13.5px; }
th, td { text-align: left; padding: .25rem 1rem .25rem 0; border-bottom: 1px solid var(--rule);
  vertical-align: top; }
td:last-child { font-family: ui-monospace, monospace; font-size: 12.5px; min-width: 16rem; }
.short { white-space: nowrap; }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; }
rect { fill: var(--hbm); opacity: .7; } rect:hover { opacity: 1; } line { stroke: var(--rule); }
polyline { fill: none; stroke: var(--live); stroke-width: 2; pointer-events: none; }
.capacity { stroke: var(--bad); stroke-width: 2; stroke-dasharray: 6 4; }
"""
_LEFT, _TOP, _WIDTH, _HEIGHT = 80, 16, 1010, 220


def _table(table: wording.Table) -> str:
    if not table.rows:
        return f"<h2>{table.title}</h2><p class=quiet>None.</p>"
    rows = ["".join(f"<th>{name}</th>" for name in table.header)]
    for row in table.rows:
        cells = (f"<td{' class=short' * (len(cell) < 28)}>{escape(cell)}</td>" for cell in row)
        rows.append("".join(cells))
    body = "".join(f"<tr>{row}</tr>\n" for row in rows)
    return f"<h2>{table.title}</h2><div class=table><table>{body}</table></div>"


def _timeline(report: Report) -> str:
    memory = report["memory"]
    if not (points := memory["timeline"]):
        return ""
    peak, capacity = max(memory["peak_bytes"], 1), memory["capacity_bytes"]
    # Beside a far larger capacity, the job would be a flat line.
    top = 1.05 * (max(peak, capacity) if 4 * peak > capacity else peak)
    width, bottom = _WIDTH / len(points), _TOP + _HEIGHT
    lines = {row["number"]: row["line"] for row in report["programs"]}

    def y(bytes: float) -> float:
        return round(bottom - _HEIGHT * bytes / top, 1)

    def rule(bytes: float, style: str = "grid") -> str:
        ends = f'x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y(bytes)}" y2="{y(bytes)}"'
        return f'<line class="{style}" {ends}/>'

    parts, corners, step, labelled = [], [], 0, -100.0
    interval = 2 ** max(int(top).bit_length() - 3, 0)
    for tick in range(0, int(top) + 1, interval):
        label = f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{size(tick)}</text>'
        parts += [rule(tick), label]
    for index, point in enumerate(points):
        x, height = _LEFT + index * width, y(point["hbm_bytes"])
        tip = f"{size(point['hbm_bytes'])}, program {point['program']}, {lines[point['program']]}"
        parts.append(
            f'<rect x="{x:.2f}" y="{height}" width="{width - (width > 4):.2f}" '
            f'height="{bottom - height:.1f}"><title>{escape(tip)}</title></rect>'
        )
        corners += [f"{edge:.2f},{y(point['tensor_bytes'])}" for edge in (x, x + width)]
        if point["step"] != step and report["steps"] and x - labelled > 70:
            name = f"step {point['step']}" if point["step"] <= report["steps"] else "after"
            parts.append(f'<line x1="{x:.2f}" x2="{x:.2f}" y1="{_TOP}" y2="{bottom + 18}"/>')
            parts.append(f'<text x="{x + 4:.2f}" y="{bottom + 16}">{name}</text>')
            labelled = x
        step = point["step"]
    bars = "HBM" if wording.was_compiled(report) else "Arrays in HBM"
    parts.append(f'<polyline points="{" ".join(corners)}"/>')
    parts += [rule(capacity, "capacity")] if capacity < top else []
    return (
        f'<h2>Memory timeline</h2><svg viewBox="0 0 {_LEFT + _WIDTH + 30} {bottom + 24}" '
        f'role="img" aria-label="{bars} at each launch">{"".join(parts)}</svg>'
        f'<p><span style="color: var(--hbm)">&#9632;</span> {bars} at each launch &emsp;'
        '<span style="color: var(--live)">&#9473;</span> Live tensors, computed yet or not &emsp;'
        f'<span style="color: var(--bad)">&#9477;</span> Capacity, {size(capacity)}'
        f"{'' if capacity < top else ', far above this chart'}</p>"
    )


def render(report: Report) -> str:
    title = escape(wording.headline(report))
    facts = (f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in wording.summary(report))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Preflight: {title}</title><style>{_STYLE}</style>",
        f"<h1 class={'passed' if report['passed'] else 'failed'}>{title}</h1>",
        f"<p class=quiet>{wording.disclaimer(report)}</p>",
        *(f"<p class=problem>{escape(problem)}</p>" for problem in report["problems"]),
        f"<dl>{''.join(facts)}</dl>",
        *(f"<p class=quiet>{escape(note)}</p>" for note in report["notes"]),
        _timeline(report),
        *map(_table, [*wording.findings(report), wording.programs(report)]),
    ]
    return "\n".join(parts) + "\n</html>\n"
