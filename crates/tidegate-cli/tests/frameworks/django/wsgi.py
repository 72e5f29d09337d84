"""The entry point for gunicorn. The database is in memory, so there must be one worker."""

import os

from django.apps import apps
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application

os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
application = get_wsgi_application()

call_command("migrate", verbosity=0)
apps.get_model("auth.User").objects.create_superuser("alice", password="right")
