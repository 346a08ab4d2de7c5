"""The envs and wrappers that come with the package."""
