"""Wagtail's own migrations, from its first table through five major versions, under kills. None may stop the run."""

import os
import re
import subprocess
from collections import Counter

import pytest

from servers.common import installed
from support.kafka import current_rows, read_topic
from support.kinds import on
from support.outcomes import delivered

pytestmark = pytest.mark.heavy

# `scripts/setup wagtail` installs each of these.
VERSIONS = ["2.16.3", "4.2.4", "5.2.8", "6.3.4", "7.1.1"]
# An upgrade has few migrations, so the kills must be close enough for some to fall into those too.
MIGRATIONS_BETWEEN_KILLS = 17

SETTINGS = """
import pymysql
import wagtail

pymysql.install_as_MySQLdb()

CORE = "wagtail.core" if wagtail.VERSION < (3,) else "wagtail"
PARTS = "admin documents embeds images search users contrib.forms contrib.redirects contrib.search_promotions"
INSTALLED_APPS = [CORE, "taggit", *("wagtail." + part for part in PARTS.split())]
INSTALLED_APPS += ["django.contrib." + part for part in ("auth", "contenttypes", "sessions", "staticfiles")]
DATABASES = {{"default": {database!r}}}
ROOT_URLCONF = "urls"
TEMPLATES = [{{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}}]
SECRET_KEY = WAGTAIL_SITE_NAME = "test"
BASE_URL = WAGTAILADMIN_BASE_URL = "http://localhost"
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
MEDIA_ROOT = "media"
STATIC_URL = "/static/"
USE_TZ = True
"""

URLS = """
from django.conf import settings
from django.urls import include, path

urlpatterns = [path("admin/", include("wagtail.admin.urls")), path("", include(settings.CORE + ".urls"))]
"""

# Django's `migrate`, which waits for an answer after each migration. Left alone, it is done before a run has started.
MIGRATE = """
import django
from django.core.management import call_command
from django.core.management.commands import migrate


class Command(migrate.Command):
    def migration_progress_callback(self, action, migration=None, fake=False):
        if action == "apply_success":
            input(f"applied {migration}\\n")


django.setup()
call_command(Command())
"""

# It also edits and deletes what the earlier versions have written, since those are the rows that were migrated.
CONTENT = """
import io
from importlib import import_module

import django
import PIL.Image
import wagtail

django.setup()

from django.conf import settings
from django.contrib.auth.models import Group, User
from django.contrib.sessions.backends.db import SessionStore
from django.core.files.base import ContentFile
from django.core.files.images import ImageFile
from wagtail.contrib.forms.models import FormSubmission
from wagtail.contrib.redirects.models import Redirect
from wagtail.contrib.search_promotions.models import SearchPromotion
from wagtail.documents.models import Document
from wagtail.images.models import Image
from wagtail.users.models import UserProfile

core = import_module(settings.CORE + ".models")
home = core.Site.objects.get().root_page
Query = SearchPromotion._meta.get_field("query").related_model

for number in range(4):
    name = f"v{wagtail.VERSION[0]}-{number}"
    user = User.objects.create_superuser(name, first_name="Zoë")
    user.groups.add(*Group.objects.all())
    UserProfile.get_for_user(user)
    session = SessionStore()
    session["user"] = name
    session.create()

    page = home.add_child(instance=core.Page(title=f"Café {name} 🐦", slug=name, owner=user))
    page.save_revision(user=user, log_action=True).publish(user=user)
    page.refresh_from_db()
    # A text that is long and compresses badly is stored apart from its row, and PostgreSQL's log may then omit it.
    page.search_description = " ".join(str(n**7 % 999983) for n in range(3000))
    page.save_revision(user=user, log_action=True)
    page.get_workflow().start(page, user)
    core.Comment.objects.create(page=page, user=user, text="Is this right?", contentpath="title")
    Redirect.add_redirect(f"/old/{name}", page)
    FormSubmission.objects.create(page=page, form_data='{"b": 1,  "a": "é"}' if wagtail.VERSION < (3,) else {"b": 1})
    Query.get(name).add_hit()
    SearchPromotion.objects.create(query=Query.get(name), page=page)

    picture = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(picture, "PNG")
    image = Image.objects.create(title=name, file=ImageFile(picture, f"{name}.png"), uploaded_by_user=user)
    image.get_rendition("width-4")
    document = Document.objects.create(title=name, file=ContentFile(b"text", f"{name}.txt"))
    for tagged in (image, document):
        tagged.tags.add("bird", name)

state = core.WorkflowState.objects.filter(status="in_progress").earliest("id")
state.current_task_state.approve(user=user)
home.get_children().first().delete(user=user)
Image.objects.earliest("id").delete()
Document.objects.earliest("id").tags.clear()
for page in home.get_children():
    page.title += "!"
    page.save_revision(user=user, log_action=True)
"""


class Site:
    """A Django project with nothing but Wagtail in it."""

    def __init__(self, folder, db):
        self.folder = folder
        if db.source()["type"] == "mysql":
            login = {"ENGINE": "django.db.backends.mysql", "HOST": f"{db.server.folder}/socket", "USER": "root"}
            login["OPTIONS"] = {"charset": "utf8mb4"}
        else:
            login = {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": db.server.port}
            login |= {"USER": "postgres", "PASSWORD": "postgres"}
        folder.mkdir()
        (folder / "settings.py").write_text(SETTINGS.format(database=login | {"NAME": db.name}))
        (folder / "urls.py").write_text(URLS)
        (folder / "migrate.py").write_text(MIGRATE)
        (folder / "content.py").write_text(CONTENT)

    def run(self, version, *arguments, after_migration=None):
        command = [installed(f"wagtail/{version}/bin/python"), "-u", *arguments]
        environment = os.environ | {"DJANGO_SETTINGS_MODULE": "settings"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        lines = []
        with subprocess.Popen(command, cwd=self.folder, env=environment, **pipes) as process:
            for line in process.stdout:
                lines.append(line)
                if line.startswith("applied "):
                    after_migration()
                    print(file=process.stdin, flush=True)
        assert process.returncode == 0, "".join(lines)


def primary_keys(db):
    """The key's columns for each table that the database has now."""
    tables = f"SELECT table_name FROM information_schema.tables WHERE table_schema = '{db.namespace}'"
    columns = f"""SELECT table_name, column_name FROM information_schema.table_constraints
        JOIN information_schema.key_column_usage USING (table_schema, table_name, constraint_name)
        WHERE table_schema = '{db.namespace}' AND constraint_type = 'PRIMARY KEY'"""
    with db.connect() as connection, connection.cursor() as cursor:
        cursor.execute(tables)
        keys = {table: [] for (table,) in cursor.fetchall()}
        cursor.execute(columns)
        for table, column in cursor.fetchall():
            keys[table].append(column)
    return keys


def keys_of(rows, columns):
    return Counter(tuple(str(row[name]) for name in columns) for row in rows)


def until_same_keys(run, pipeline, table, columns):
    expected = keys_of(pipeline.database.rows(table), columns)

    def has_them():
        rows = delivered(pipeline, table)
        return rows is not None and keys_of(rows, columns) == expected

    run.until(has_them, f"the keys of {table}")


def print_whole_reads(pipeline):
    reads = [read for run in pipeline.runs for read in re.findall(r"copying (\S+) again, because (.*)", run.log)]
    print(f"{len(reads)} reads of a whole table:")
    for reason, count in Counter(reason for _, reason in reads).most_common():
        tables = sorted({table.split(".")[-1] for table, its_reason in reads if its_reason == reason})
        print(f"{count:4} because {reason}: {', '.join(tables)}")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("pace", ["in step", "behind"])
@on("postgres", "mysql")
def test_no_upgrade_of_wagtail_stops_the_run(db, new_pipeline, kafka, tmp_path, pace):
    """In step, the run meets nearly every schema in between. Behind, it reads a log that the catalog has outrun."""
    site, pipeline = Site(tmp_path / "site", db), new_pipeline(db, "kafka", "iceberg")
    if pace == "behind":
        # With the default interval, a kill takes back the work of many migrations.
        del pipeline.settings["checkpoint.interval"]
    # A pattern that matches no table is refused, so Django's very first migration comes before the run.
    site.run(VERSIONS[0], "-m", "django", "migrate", "contenttypes", "0001")
    live = pipeline.start().until_started()
    applied = Counter()

    def after_migration():
        nonlocal live
        applied[version] += 1
        if applied.total() % MIGRATIONS_BETWEEN_KILLS == 0:
            # `kill` fails if the run has ended by itself.
            live.until_started().kill()
            live = pipeline.start()
        elif pace == "in step":
            until_same_keys(live, pipeline, "django_migrations", ["id"])

    for version in VERSIONS:
        site.run(version, "migrate.py", after_migration=after_migration)
        assert applied[version] > 0, version
        site.run(version, "content.py")
        # The next upgrade must meet rows that the sinks have, or a late snapshot could hide what it does to them.
        for table, columns in primary_keys(db).items():
            until_same_keys(live, pipeline, table, columns)

    live.kill()
    print(f"{applied.total()} migrations under {len(pipeline.runs)} kills: {dict(applied)}")
    pipeline.catch_up()
    print_whole_reads(pipeline)
    verified = pipeline.command("verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr

    # Each version has made four pages and deleted one, beside the root and the home page.
    assert len(pipeline.iceberg_rows("wagtailcore_page")) == 2 + 3 * len(VERSIONS)
    keys = primary_keys(db)
    for table, columns in keys.items():
        expected = keys_of(db.rows(table), columns)
        assert keys_of(pipeline.iceberg_rows(table), columns) == expected, table
        assert keys_of(current_rows(read_topic(kafka, f"{db.namespace}.{table}")), columns) == expected, table
    print(f"{len(keys)} tables have the same keys")
