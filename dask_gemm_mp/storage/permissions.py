"""Who may use a local file or folder, so that what replaces it is open to nobody else."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Permissions:
    """The mode, owner, group and POSIX access list of a file or folder."""

    mode: int
    owner: int
    group: int
    acl: bytes | None

    @classmethod
    def read(cls, path: str, others: Iterable[str] = ()) -> Permissions:
        """The permissions of `path`, without any right that one of `others` does not give."""
        found = os.stat(path)
        mode = stat.S_IMODE(found.st_mode)
        for other in others:
            with suppress(FileNotFoundError):
                mode &= os.stat(other).st_mode
        # The owner must be able to fill the new file or folder.
        mode |= stat.S_IRWXU if stat.S_ISDIR(found.st_mode) else stat.S_IRUSR | stat.S_IWUSR
        permissions = cls(mode, found.st_uid, found.st_gid, None)
        if sys.platform == "linux":
            with suppress(OSError):  # Most files have no access list.
                permissions = replace(permissions, acl=os.getxattr(path, _ACL))
        return permissions

    def apply(self, path: str) -> None:
        """Set these on a new file or folder, as far as this user and the file system can."""
        if sys.platform != "win32":
            with suppress(OSError):
                os.chown(path, -1, self.group)
            with suppress(OSError):
                os.chown(path, self.owner, -1)
        if sys.platform == "linux":
            with suppress(OSError):
                if self.acl is None:
                    os.removexattr(path, _ACL)  # It may have inherited one from its folder.
                else:
                    os.setxattr(path, _ACL, self.acl)
        mode = self.mode
        if os.stat(path).st_gid != self.group:
            # Another group gets only the rights that everybody had.
            allowed = (mode & stat.S_IRWXO) << 3
            mode &= ~stat.S_IRWXG | allowed
        with suppress(OSError):
            os.chmod(path, mode)


@dataclass(frozen=True)
class TreePermissions:
    """The permissions for the files and the folders of a tree. None leaves the defaults."""

    files: Permissions | None = None
    folders: Permissions | None = None

    @classmethod
    def read(cls, top: str, sample: str) -> TreePermissions:
        """The strictest modes under the folder `top`.

        Folders get the owner, group and access list of `top`, and files those of the file `sample`.
        """
        folders = []
        files = []
        for folder, _, names in os.walk(top):
            folders.append(folder)
            files += [os.path.join(folder, name) for name in names]
        return cls(Permissions.read(sample, files), Permissions.read(top, folders))
