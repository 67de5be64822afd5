from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = [
        migrations.CreateModel(
            "Invoice",
            [
                ("order_id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("cents", models.IntegerField()),
                ("status", models.CharField(max_length=10)),
            ],
        )
    ]
