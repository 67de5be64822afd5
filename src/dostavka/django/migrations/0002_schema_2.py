from django.db import migrations

from dostavka.django.operations import Upgrade


class Migration(migrations.Migration):
    dependencies = [("dostavka", "0001_initial")]
    atomic = False  # the step takes its own lock and transaction
    operations = [Upgrade(2)]
