"""The kinds of stage that a plan is made of, a file or a folder for each. `stage.py` has their protocol."""
