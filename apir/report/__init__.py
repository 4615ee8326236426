"""A plan as one self-contained page, and its timeline as a Chrome trace."""

from apir.report.page import Report

__all__ = ["Report"]
