"""A record of one real pass, on which the guard computes without running the user's code again.

    with (recorder := Recorder()):
        model(x).sum().backward()
    replay(recorder.tape, on_output, widens=lambda operation: True)

`recording` writes the tape, and `replay` computes its operations again, each as it was recorded or in fp32.
"""
