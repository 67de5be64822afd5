from django.db import migrations

from dostavka.django.operations import Upgrade


class Migration(migrations.Migration):
    initial = True
    atomic = False  # the step takes its own lock and transaction
    operations = [Upgrade(1)]
