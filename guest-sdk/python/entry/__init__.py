"""Makes a component of an ordinary script. It knows nothing of training.

componentize-py imports `command` at build time and keeps a snapshot of the interpreter, but none of its files. So
the snapshot holds the sources as data, and the project's code is first executed when the experiment runs.
"""
