from browser import chromium, lab, page, reader  # noqa: F401  Fixtures for every test marked `system`.
from claude_code import claude  # noqa: F401
