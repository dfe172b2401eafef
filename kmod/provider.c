// SPDX-License-Identifier: GPL-2.0-only
#include "provider.h"

LIST_HEAD(tc_providers);

bool tc_providers_classify(const struct net_device *dev, struct tc_device *device)
{
	struct tc_provider *provider;

	list_for_each_entry(provider, &tc_providers, list)
		if (provider->classify(dev, device))
			return true;
	return false;
}
