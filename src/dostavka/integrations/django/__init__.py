"""The database port on a Django database alias. The app that users install is `dostavka.django`."""
