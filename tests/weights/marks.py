import pytest
import torch

needs_marks = pytest.mark.skipif(torch.__version__ < "2.13", reason="marks came with torch 2.13")
