"""All that runs under the SDK's Python 3.8, with numpy alone."""
