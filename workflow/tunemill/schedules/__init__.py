"""Kernel families: what each computes, and the design space that MetaSchedule searches."""
