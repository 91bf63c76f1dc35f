"""The row engine: walks the rows along an axis in any layout, so that a kernel is only its maths.

A kernel is a `kernel.row_kernel`, and `plan.plan_rows` chooses its walk. No op is named here.
"""
