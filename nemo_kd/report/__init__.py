"""What a run achieved, as a page and as a table, made from the files in its `out_dir`."""

from nemo_kd.report.page import write_report
from nemo_kd.report.summary import summary_table
