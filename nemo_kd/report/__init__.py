"""What a run achieved, as a page, a table and a model card, made from the files in its `out_dir`."""

from nemo_kd.report.card import write_card
from nemo_kd.report.page import write_report
from nemo_kd.report.summary import summary_table
from nemo_kd.report.verdict import verdict_text
