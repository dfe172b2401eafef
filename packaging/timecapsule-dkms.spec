# SPDX-License-Identifier: MIT
#
# From a checkout:  rpmbuild -bb --build-in-place packaging/timecapsule-dkms.spec
#
# The recorder is linked statically. Where the distribution has no static libpcap and libxxhash,
# as RHEL has not, build it elsewhere and add: --define 'recorder FILE'

%global debug_package %{nil}
%global _build_id_links none

Name:           timecapsule-dkms
Version:        %(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
Release:        1%{?dist}
Summary:        In-band packet latency tracer for virtualized hosts
License:        MIT AND GPL-2.0-only
ExclusiveArch:  x86_64
BuildRequires:  gcc make glibc-static
Requires:       dkms gcc make kernel-devel

%description
The sources of Time Capsule's kernel modules, which DKMS builds for each
installed kernel, and its static recorder. Nothing is loaded on installing.

%install
RECORDER='%{?recorder}' packaging/stage.sh %{buildroot}

%post
dkms add -m timecapsule -v %{version} --rpm_safe_upgrade
dkms install -m timecapsule -v %{version} || :

%preun
dkms remove -m timecapsule -v %{version} --all --rpm_safe_upgrade || :

%files
/usr/bin/timecapsule-probe
/usr/bin/timecapsule-recorder
/usr/src/timecapsule-%{version}
%doc /usr/share/doc/timecapsule-dkms
