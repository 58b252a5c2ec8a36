"""What ran where, and why.

`data` turns a recording into the dict that `to_dict` returns. Every format is made from that dict
alone, so a report that was saved and loaded again can do all that the original could.
"""

from fxsplit_backend.report.report import DEFAULT_BANDWIDTH, Report, record

__all__ = ["DEFAULT_BANDWIDTH", "Report", "record"]
