"""Everything that runs on torch, TorchRec and FBGEMM."""
