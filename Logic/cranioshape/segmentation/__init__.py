"""From a CT, label map or mesh to one bone, with its metal and the user's regions."""
