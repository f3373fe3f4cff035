"""One reader for each log format. Each is `exchanges(lines, depth)`, and yields `Exchange`s."""
