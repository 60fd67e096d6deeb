"""The serving figures: each runner in a new process, with several callers at once.

That process's memory and start-up time are measured. So `server`, `deployment` and the modules
under `runtimes` import only the standard library and their own runtime.
"""
