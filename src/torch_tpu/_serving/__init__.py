"""The serving core, which the plugins for vLLM and SGLang share. It imports neither."""
