"""LLaMA-Factory imports torchaudio, and uses it only for audio samples."""
