// The handle of c10::DDPLoggingData.
#pragma once

#include <c10/util/Logging.h>

#include <mutex>

#include "cells.h"

struct ts_ddp : torchshim::Handle {
  explicit ts_ddp(c10::DDPLoggingData initial = {})
      : Handle(torchshim::Kind::DDPLoggingData, &data), data(std::move(initial)) {}
  c10::DDPLoggingData data;
  std::mutex mutex;
};
