"""The pass/fail checks of `glyphscope check`: limits, measurements and the baseline comparison."""
