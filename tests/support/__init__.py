"""What the end-to-end tests share: the real binary, real servers, and readers that we did not write."""

import pytest

pytest.register_assert_rewrite("support.kafka", "support.pipeline", "support.types", "support.workload")
