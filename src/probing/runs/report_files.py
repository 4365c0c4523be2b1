"""Recognition of report files by their content, for a directory whose manifest does not list them.

Format 1 has no manifest, and a copy such as `cp -r run/* copy/` omits it.
"""

import re
from pathlib import Path

_CONTENT_PATTERNS = {
    "report.html": rb"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'[;"][ >]""",
    "summary.csv": rb"\Arun,(model,dataset,precision,noise,protocol,seed,metric,[^\n]*,)?error\r\n",
    "contrasts.csv": rb"\Aaxis,baseline,variant,quantity,difference,difference_low,difference_high,p_adjusted,",
    "cosines.csv": rb"\Awhere,first,second,layer,cosine(,above_chance)?\r\n",
    "figures/curves.csv": rb"\Alayer,score,low,high,depth,metric,run\r\n",
}


def is_report_file(directory: Path, name: str) -> bool:
    """Return whether the file `name` in `directory` looks like a page, table or figure that this package wrote."""
    if name in _CONTENT_PATTERNS:
        return re.search(_CONTENT_PATTERNS[name], (directory / name).read_bytes()) is not None
    path, report_path = Path(name), directory / "report.html"
    if not name.startswith("figures/") or not report_path.is_file() or not is_report_file(directory, "report.html"):
        return False
    # A figure's caption links to its PDF and its table. In format 1, it names the PDF without a link.
    listed_name = (path.with_suffix(".pdf") if path.suffix == ".png" else path).as_posix()
    page = report_path.read_bytes()
    return any(text.encode() in page for text in (f'<a href="{listed_name}">', f'<span class="file">{listed_name}<'))
