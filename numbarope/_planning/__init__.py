"""The checks of a call, and the plan that follows from them.

A planner takes a call's `Arguments` and its options. What it reads of them is traced (see
`_core.symbolic`), so that its checks and its plan serve every later call that passes its guards.
"""
