pytest_plugins = ["ray_fixtures", "s3_fixtures"]
