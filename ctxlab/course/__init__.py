"""One module a lesson: the samples, figures and exercises that only it uses."""
